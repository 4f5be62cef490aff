"""`--export_sft`: the distinct, finished, correct responses of an evaluation, as conversations to fine-tune on."""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grpocli.errors import UserError
from grpocli.pictures import PictureStore
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.turns import templated_turns
from grpocli.records import Prompt, Reason
from grpocli.storage.files import write_text
from grpocli.trajectory import Group, TrajectoryMetadata

log = logging.getLogger(__name__)

_THINK = "<think>"


def check_destination(name: str) -> None:
    path = Path(name).expanduser().absolute()
    if os.path.lexists(path):
        raise UserError(f"--export_sft {name} exists already. Remove it, or choose another name.")
    folder = next(each for each in path.parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"--export_sft {name}: cannot write in {folder}. Choose another place.")


class SftFile:
    """JSON Lines of `messages`, which grows with each model that is evaluated."""

    def __init__(self, name: str, chat_format: ChatFormat, pictures: PictureStore) -> None:
        self._pictures = pictures
        self._path, self._chat_format = Path(name).expanduser().absolute(), chat_format
        self._lines: dict[str, None] = {}

    def add(self, groups: Iterable[Group]) -> None:
        for group in groups:
            for response in group.responses:
                if response.score.reason is Reason.CORRECT and not response.truncated:
                    self._lines[json.dumps(self._row(group.prompt, response)) + "\n"] = None
        write_text(self._path, "".join(self._lines))
        log.log(logging.INFO if self._lines else logging.WARNING, f"{self._path} holds {len(self._lines):,} responses.")

    def _row(self, prompt: Prompt, response: TrajectoryMetadata) -> dict[str, Any]:
        chat, is_text_template = self._chat_format.chat, self._chat_format.template.text is not None
        # A text template may hold a system message or a worked example, which the response was written under.
        messages = [*((is_text_template and templated_turns(prompt.text)) or map(dict, prompt.messages))]
        opening = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        if not opening and prompt.text.rstrip().endswith(_THINK):
            opening = prompt.text[prompt.text.rindex(_THINK) :]
        turns = [dict(each) for each in response.turns] or [{"role": "assistant", "text": response.text}]
        turns[0]["text"] = opening + turns[0]["text"]
        last_written = max(at for at, each in enumerate(turns) if each["role"] == "assistant")
        messages += [{"role": each["role"], "content": each["text"]} for each in turns[: last_written + 1]]
        tools = chat.variables.get("tools") if chat else None
        images = self._pictures.paths(prompt.pictures, self._path.with_name(f"{self._path.stem}_images"))
        return {"messages": messages} | {name: cell for name, cell in (("tools", tools), ("images", images)) if cell}
