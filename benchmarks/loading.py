"""Time the loading of a large JSON Lines file of distinct rows: python benchmarks/loading.py"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer
from workload import questions

from grpocli.cluster.resources import peak_resident_bytes
from grpocli.config.resolve import resolve
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.loading import DataLoader
from grpocli.prompts.templates import TEMPLATES, Template


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[180_000, 1_800_000])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    tokenizer = Qwen2Tokenizer(vocab={token: i for i, token in enumerate(sorted(ByteLevel.alphabet()))}, merges=[])
    template = Template("qwen_math", TEMPLATES["qwen_math"], takes_instruction=True)
    stories = questions(100, None)
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "rows.jsonl"
            with path.open("w") as file:
                for row in range(count):
                    file.write(json.dumps({"problem": f"{row}: {stories[row % 100]}", "answer": str(row)}) + "\n")
            config, started = resolve({"pretrain": "unused", "prompt_data": str(path)}), time.process_time()
            encoder = PromptEncoder(config, ChatFormat(tokenizer, frozenset(), template=template))
            loader = DataLoader(config, encoder, needs_answer=True, keeps_columns=False, hub=HubDatasets())
            rows = len(loader.training(room=1024))
        result = {"rows": rows, "seconds": time.process_time() - started, "gib": peak_resident_bytes() / 2**30}
        print(json.dumps(result) if options.json else "{rows:,} rows: {seconds:.1f} s, {gib:.2f} GiB".format(**result))


if __name__ == "__main__":
    main()
