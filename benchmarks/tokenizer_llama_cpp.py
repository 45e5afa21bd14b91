"""Whether llama.cpp turns text into the same ids as a tokenizer from `inkgpt train_tokenizer`.

python benchmarks/tokenizer_llama_cpp.py runs/train_tokenizer corpus.txt ... [--llama_tokenize PATH]

Needs `pip install gguf` and llama.cpp's `llama-tokenize`. Exits with status 1 if any ids differ.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
from tokenizers import Tokenizer

from inkgpt.recipes.data import load_records
from inkgpt.tokenizer.bpe import LLAMA_CPP_SPLIT, SPECIAL_TOKENS

AWKWARD = "I'LL say   it's 12345.678\r\n\r\n\t\tdef f(x):\n    return x  \n"
AWKWARD += "你好，世界！１２３　é e\u0301 👩‍👩‍👧 مرحبا \\n end  "


def write_vocabulary(tokenizer: Tokenizer, path: Path) -> None:
    tokens = [tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size())]
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(LLAMA_CPP_SPLIT)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in SPECIAL_TOKENS else "NORMAL"] for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--llama_tokenize", default="llama-tokenize")
    parser.add_argument("--characters", type=int, default=100_000, help="of each source")
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(args.tokenizer / "tokenizer.json"))
    texts = {Path(name).name: "<|endoftext|>".join(load_records(name, "text")["text"]) for name in args.sources}
    agreed = []
    with tempfile.TemporaryDirectory() as folder:
        write_vocabulary(tokenizer, vocabulary := Path(folder, "vocabulary.gguf"))
        for name, whole in {"awkward cases": AWKWARD, **texts}.items():
            text = whole[: args.characters]
            command = [args.llama_tokenize, "-m", vocabulary, "--stdin", "--ids", "--no-escape", "--log-disable"]
            theirs = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
            agreed.append(theirs == tokenizer.encode(text).ids)
            print(f"{name}: {len(theirs):,} ids, {'the same' if agreed[-1] else 'DIFFERENT'}")
    raise SystemExit(not all(agreed))


if __name__ == "__main__":
    main()
