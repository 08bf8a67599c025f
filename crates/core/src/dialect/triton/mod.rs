//! Triton, with its vLLM and TensorRT-LLM backends. Requests and replies are named tensors, whose
//! meaning `tensors` reads; `http` and `grpc` only say how to find them.

mod grpc;
mod http;
mod tensors;

pub use self::grpc::{INFER, STREAM_INFER};
pub use self::http::GENERATE;
