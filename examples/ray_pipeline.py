"""objdet as one step of your own Ray Data pipeline. Needs the `ray` extra.

    python examples/ray_pipeline.py [FOLDER]

For a results file that resumes, `objdet predict FOLDER --output FILE --ray` does all of this.
"""

import json
import sys
from pathlib import Path

import objdet
from objdet.scoring.ray_data import RayPredictor
from objdet.scoring.ray_session import import_ray, ray_session

ray = import_ray()

folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
paths = [{"path": str(path.resolve())} for path in sorted(folder.rglob("*.jpg"))]

# A local Ray; pass an address to join a cluster.
with ray_session():
    gpus = int(ray.cluster_resources().get("GPU", 0))
    scored = ray.data.from_items(paths).map_batches(
        RayPredictor,
        # Loaded once and shared, so that the workers need neither the network nor the file.
        fn_constructor_args=(ray.put(objdet.load("detr_resnet50")),),
        fn_constructor_kwargs={"column": "path", "min_score": 0.8},
        batch_size=32,
        compute=ray.data.ActorPoolStrategy(size=gpus or 1),
        num_cpus=1,
        num_gpus=1 if gpus else 0,
    )
    for record in scored.iter_rows():
        row = json.loads(record["row"])
        print(row.get("error") or objdet.Result.from_dict(row))
