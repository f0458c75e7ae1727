"""The code in the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def code_of(page):
    text = page.read_text(encoding="utf-8")
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
