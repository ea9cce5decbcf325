"""Which of a model's files are downloaded, and which tokens end its samples."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pitstop.models.huggingface import inspect_model
from tests.support.models import EOS, VOCABULARY

COMMIT, BLOB = "a" * 40, "b" * 40
WANTED = ["config.json", "model.safetensors", "preprocessor_config.json", "chat_template.jinja", "tokenizer.model.v3"]
WANTED += ["additional_chat_templates/tool_use.jinja", "modeling_mine.py", "LICENSE"]
FILES = [*WANTED, "pytorch_model.bin", "original/model.safetensors", "onnx/config.json", "model.gguf"]


class Hub(BaseHTTPRequestHandler):
    """Serves one repository, whose files all hold `{}`."""

    def do_GET(self):
        body = {}
        if "/tree/" in self.path:
            body = [{"type": "file", "path": name, "size": 2, "oid": BLOB} for name in FILES]
        elif self.path.startswith("/api/"):
            body = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        content = json.dumps(body).encode()
        self.send_response(200)
        for header in {"X-Repo-Commit": COMMIT, "ETag": BLOB, "Content-Length": len(content)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()


def test_a_download_has_the_side_files_and_no_other_weights_and_offline_needs_only_what_workers_read(tmp_path):
    def download(offline):
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": offline}
        env = os.environ | hub | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        code = "from pitstop.models.huggingface import download_model; print(download_model('some/model'))"
        return Path(subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        folder = download("0")
        server.shutdown()
    assert {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} == set(WANTED)
    (folder / "LICENSE").unlink()
    assert download("1") == folder


def test_a_stop_token_outside_the_vocabulary_is_dropped(model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, VOCABULARY]}))
    assert inspect_model(str(folder)).stop_tokens == [7, EOS]
