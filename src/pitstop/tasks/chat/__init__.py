"""Turns messages into tokens by the model's chat template, and sampled tokens back into replies.

The rest of Pitstop uses `Renderer` and the other names here. The modules beside `renderer` are its parts.
"""

from pitstop.tasks.chat.history import History, Prompt
from pitstop.tasks.chat.renderer import ParsedReply, Renderer
from pitstop.tasks.chat.reply_format import reply_message, result_message

__all__ = ["History", "ParsedReply", "Prompt", "Renderer", "reply_message", "result_message"]
