"""A verifiers taskset without end. It rewards the letters of a reply, and may offer a tool that keeps a count."""

import itertools

import verifiers.v1 as vf

__all__ = ["CountingTaskset"]


class Count(vf.State):
    total: int = 0


class Counter(vf.Toolset[vf.SharedToolsetConfig, Count]):
    TOOL_PREFIX = "counter"

    @vf.tool
    async def add(self, number: int) -> str:
        """Adds to the count, and returns it."""
        self.state.total += number
        return f"total {self.state.total}"


class CountingData(vf.TaskData):
    scale: float


class CountingTask(vf.Task[CountingData, Count]):
    @vf.reward(weight=0.5)
    async def letters(self, trace: vf.Trace) -> float:
        if trace.last_reply == "unscorable":
            raise ValueError("no score for that")
        return self.data.scale * sum(each.isascii() and each.isalpha() for each in trace.last_reply or "")

    @vf.reward
    async def count(self, trace: vf.Trace) -> float:
        return 100.0 * trace.state.total


class CountingConfig(vf.TasksetConfig):
    scale: float = 0.25
    with_tool: bool = False


class CountingTaskset(vf.Taskset[CountingTask, CountingConfig]):
    INFINITE = True

    @classmethod
    def toolsets(cls, config):
        return [Counter(vf.SharedToolsetConfig())] if config.with_tool else []

    def load(self):
        for number in itertools.count():
            data = CountingData(prompt=f"Say {number}", system_prompt="Be brief.", scale=self.config.scale)
            yield CountingTask(data, self.config.task)


if __name__ == "__main__":
    Counter.run()
