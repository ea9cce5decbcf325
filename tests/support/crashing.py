"""The built-in engine, with a fault: a prompt that holds POISON makes its model raise, which ends the server."""

from pitstop.engines.builtin.adapter import Builtin
from tests.support.models import byte_tokenizer

POISON = "~~~~"


class Crashing(Builtin):
    module = __spec__.name


def main():
    from pitstop.engines.builtin import server
    from pitstop.engines.builtin.static_batch import StaticBatch

    join, tokenizer = StaticBatch.join, byte_tokenizer()

    def faulty(batch, contexts, sampled=()):
        if any(POISON in tokenizer.decode(context.tolist()) for context in contexts):
            raise IndexError("poisoned")
        return join(batch, contexts, sampled)

    StaticBatch.join = faulty
    server.main()


if __name__ == "__main__":
    main()
