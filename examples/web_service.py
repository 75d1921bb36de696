"""A web service that answers an uploaded image with its detections.

    pip install fastapi python-multipart uvicorn
    uvicorn examples.web_service:app
    curl -F image=@examples/coffee.jpg "localhost:8000/detect?min_score=0.9"

Its OpenAPI page, at /docs, describes the answer.
"""

from fastapi import FastAPI, Request, UploadFile
from fastapi.responses import JSONResponse

import objdet

app = FastAPI(title="objdet")
model = objdet.load("detr_resnet50")


# Not `async`: FastAPI then runs it in a thread, and threads may share a model.
@app.post("/detect")
def detect(image: UploadFile, min_score: float | None = None) -> objdet.Result:
    return model.predict(image.file, min_score=min_score)


@app.exception_handler(objdet.ObjdetError)
def refuse(request: Request, error: objdet.ObjdetError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_code=422)
