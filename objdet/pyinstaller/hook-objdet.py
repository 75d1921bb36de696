"""What PyInstaller cannot learn from objdet's import statements."""

from importlib.util import find_spec

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

from objdet.zoo.manifest import manifest_path

# Extras are imported by name. Those that are installed go in, unless `--exclude-module` names them.
_EXTRAS = ["av", "nncf", "onnxscript", "openvino", "pillow_heif", "supervision", "transformers"]
_EXTRAS += ["pyarrow", "pyarrow.parquet"]

hiddenimports = collect_submodules("objdet")
hiddenimports += [name for name in _EXTRAS if find_spec(name.partition(".")[0])]
datas = [(str(manifest_path()), "objdet"), *collect_data_files("objdet")]
# Triton compiles kernels from their source, and OpenVINO's cache is keyed by the networks' source.
module_collection_mode = "pyz+py"
