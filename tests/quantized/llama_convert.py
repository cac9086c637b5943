"""llama.cpp's converter, whose path is the argument. It takes seconds to import, so one process does every job.

Each line of input is a command line in JSON. It is answered by a line: null, or what went wrong.
"""

import json
import logging
import runpy
import sys
import traceback
from pathlib import Path

converter, answers, sys.stdout = Path(sys.argv[1]), sys.stdout, sys.stderr
sys.path[:0] = [str(converter.parent), str(converter.with_name("gguf-py"))]
logging.disable(logging.WARNING)
program = runpy.run_path(str(converter))

# It recognizes a byte-level vocabulary by a hash of some token ids, which it can't have for the tests' own tiny one.
text_model = sys.modules["conversion.base"].TextModel
recognize = text_model.get_vocab_base_pre
text_model.get_vocab_base_pre = lambda self, tokenizer: recognize(self, tokenizer) if len(tokenizer) > 999 else "gpt-2"

for line in sys.stdin:
    sys.argv[1:], failure = json.loads(line), None
    try:
        program["main"]()
    except (Exception, SystemExit):
        failure = traceback.format_exc()
    print(json.dumps(failure), file=answers, flush=True)
