"""Runs in OPEA's Python: a ChatQnA megaservice with one step. Arguments: its port, and the model server's."""

import sys
from typing import Any

import uvicorn
from comps import MicroService, ServiceOrchestrator, ServiceType
from comps.cores.proto.docarray import LLMParams
from fastapi import FastAPI, Request


def main(port: int, model_port: int) -> None:
    model = MicroService(
        name="llm",
        host="127.0.0.1",
        port=model_port,
        endpoint="/v1/chat/completions",
        use_remote_service=True,
        service_type=ServiceType.LLM,
    )
    orchestrator, app = ServiceOrchestrator(), FastAPI()
    orchestrator.add(model)

    async def chatqna(request: Request) -> Any:
        asked = await request.json()
        messages = [{"role": "user", "content": asked["messages"]}]
        settings = LLMParams(stream=True, max_tokens=asked["max_tokens"])
        results, _ = await orchestrator.schedule({"messages": messages}, llm_parameters=settings)
        return results[model.name]

    app.add_api_route("/v1/chatqna", chatqna, methods=["POST"])
    uvicorn.run(app, host="127.0.0.1", port=port)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
