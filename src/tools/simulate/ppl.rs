//! The simulator's ppl.llm.serving service.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};

use super::engine::{Emitted, Engine, Fault, Wish};
use crate::tools::ppl::llm_service_server::LlmService;
use crate::tools::ppl::{
    BatchedRequest, BatchedResponse, Detail, FinishReason, Request, Response, Status, Tokens,
};

pub struct Service(pub Arc<Engine>);

#[tonic::async_trait]
impl LlmService for Service {
    type GenerationStream = BoxStream<'static, Result<BatchedResponse, tonic::Status>>;

    async fn generation(
        &self,
        call: tonic::Request<BatchedRequest>,
    ) -> Result<tonic::Response<Self::GenerationStream>, tonic::Status> {
        let (metadata, _, batch) = call.into_parts();
        let headers = metadata.into_headers();
        let generate = |request: Request| {
            let stopping = request.stopping_parameters.unwrap_or_default();
            let (limit, ignores_eos) = (stopping.max_new_tokens, stopping.ignore_eos_token);
            let ids = request.tokens.as_ref().map_or(0, |tokens| tokens.ids.len());
            let prompt_tokens = (request.prompt.split_whitespace().count() + ids) as u64;
            let wish =
                Wish { prompt_tokens, limit: Some(limit.max(1)), ignores_eos, ..Wish::default() };
            let mut plan = self.0.plan(&headers, wish);
            if limit == 0 {
                // As the real server does.
                plan.fault = Some(Fault::Refuse);
            }
            let id = request.id;
            let answers_in_ids = request.prompt.is_empty();
            let responses =
                self.0.generate(&plan, 0).map(move |step| response(id, answers_in_ids, &step));
            responses.map(|response| Ok(BatchedResponse { rsp: vec![response] })).boxed()
        };
        Ok(tonic::Response::new(stream::select_all(batch.req.into_iter().map(generate)).boxed()))
    }
}

fn response(id: u64, answers_in_ids: bool, step: &Emitted) -> Response {
    let Emitted::Token { text, is_last, .. } = *step else {
        return Response { id, status: Status::Failed.into(), ..Response::default() };
    };
    let reason = if text.is_empty() { FinishReason::EosToken } else { FinishReason::Length };
    Response {
        id,
        status: if is_last { Status::Finished } else { Status::Processing }.into(),
        generated: if answers_in_ids { "" } else { text }.into(),
        tokens: answers_in_ids.then(|| Tokens { ids: vec![text.bytes().map(u32::from).sum()] }),
        detail: Some(Detail { finish_reason: reason.into(), ..Detail::default() }),
    }
}
