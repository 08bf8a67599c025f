//! The code that is generated from `proto/ppl_llm.proto`, for the simulator and the load generator.

tonic::include_proto!("ppl.llm.proto");
