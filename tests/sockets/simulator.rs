//! The simulator's endings, seen through the proxy.

use record::{Doubt, SequenceRecord};
use serde_json::json;

use crate::support::raw::{End, post};
use crate::support::{Sidecar, simulator};

async fn reply(headers: &str, running_usage: bool) -> (Sidecar, SequenceRecord) {
    let (_simulator, upstream) = simulator("--first-token 1ms --token-gap 5ms");
    let sidecar = Sidecar::start(upstream, "");
    let options = json!({"include_usage": true, "continuous_usage_stats": running_usage});
    let body = json!({"stream": true, "max_tokens": 40, "stream_options": options}).to_string();
    let mut client = End::connect(sidecar.address).await;
    client.send(post("/v1/chat/completions", headers, &body)).await;
    let sequence = sidecar.record().await.sequences.remove(0);
    (sidecar, sequence)
}

#[tokio::test]
async fn an_end_token_is_billed_and_not_sent() {
    let (_, sequence) = reply("x-simulate: eos\r\n", false).await;
    assert_eq!(sequence.finish_reason.as_deref(), Some("stop"));
    assert_eq!((sequence.chunks, sequence.output_tokens), (29, Some(30)));
    assert_ne!(sequence.withheld.tpot, Some(Doubt::UnplacedTokens));
}

#[tokio::test]
async fn a_tool_call_holds_back_its_markup_unless_usage_runs() {
    let (_, sequence) = reply("x-simulate: tool\r\n", false).await;
    assert_eq!(sequence.finish_reason.as_deref(), Some("tool_calls"));
    assert_eq!((sequence.chunks, sequence.output_tokens), (18, Some(30)));
    let [low, high] = sequence.bounds_ms.tpot.unwrap();
    assert!(low < high);
    let (_, sequence) = reply("x-simulate: tool\r\n", true).await;
    assert_ne!(sequence.withheld.tpot, Some(Doubt::UnplacedTokens));
}
