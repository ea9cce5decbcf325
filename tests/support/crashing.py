"""The built-in engine, with a fault: a prompt that holds POISON makes its model raise, which ends the server."""

from pitstop.engines.builtin.adapter import Builtin
from tests.support.models import byte_tokenizer

POISON = "~~~~"


class Crashing(Builtin):
    module = __spec__.name


def main():
    from pitstop.engines.builtin import server
    from pitstop.engines.builtin.runner import TransformersRunner

    prefill, tokenizer = TransformersRunner.prefill, byte_tokenizer()

    def faulty(runner, contexts):
        if any(POISON in tokenizer.decode(list(context)) for context in contexts):
            raise IndexError("poisoned")
        return prefill(runner, contexts)

    TransformersRunner.prefill = faulty
    server.main()


if __name__ == "__main__":
    main()
