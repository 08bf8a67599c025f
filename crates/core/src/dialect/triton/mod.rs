//! Triton, with its vLLM and TensorRT-LLM backends. Requests and replies are named tensors, whose
//! meaning `tensors` reads; `http` and `grpc` only say how to find them.

mod grpc;
mod http;
mod tensors;

pub(crate) use self::grpc::INFER;
pub use self::grpc::STREAM_INFER;
pub(crate) use self::http::GENERATE;
