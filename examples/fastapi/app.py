"""An owner's own FastAPI app, with a shield in place of the model.

pip install ./runtime fastapi uvicorn
MODEL=model.onnx STATE=state API_KEYS='{"a long secret": "acme"}' uvicorn --app-dir examples/fastapi app:app
curl -H "X-API-Key: a long secret" --data-binary @photo.jpg http://127.0.0.1:8000/predict
"""

import json
import os
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from cloneward_runtime import RequestError, Shield

LARGEST_FILE = 2**25
CLIENTS = json.loads(os.environ["API_KEYS"])

shield = Shield(os.environ["MODEL"], state=os.environ["STATE"], quota=10_000, on_alarm="block")
app = FastAPI()


async def client_of(x_api_key: Annotated[str, Header()] = "") -> str:
    """Stand in for your own check of callers. A caller must not be able to choose its name."""
    if x_api_key not in CLIENTS:
        raise HTTPException(401, "Expected your key in X-API-Key.")
    return CLIENTS[x_api_key]


@app.post("/predict")
async def predict(request: Request, client: Annotated[str, Depends(client_of)]) -> dict[str, float]:
    photo = bytearray()
    async for chunk in request.stream():
        photo += chunk
        if len(photo) > LARGEST_FILE:
            raise HTTPException(413, "Expected a smaller file.")
    return await run_in_threadpool(shield.predict, bytes(photo), client=client)


@app.exception_handler(RequestError)
async def refuse(request: Request, error: RequestError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, error.status, error.headers)
