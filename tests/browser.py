"""Lay pages out in Chromium, and find text that runs together or is cut off."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

# Two pieces of text run together if they touch on one line, with a letter or digit on both sides.
CHECK = """
function faults(page) {
  const found = [], width = page.documentElement.clientWidth, walk = page.createTreeWalker(page.body, 4);
  for (let node, last; (node = walk.nextNode()); ) {
    const range = page.createRange();
    range.selectNodeContents(node);
    const boxes = [...range.getClientRects()];
    if (!boxes.length) continue;
    const edge = Math.min(width, node.parentElement.closest(".scroll")?.getBoundingClientRect().right ?? width);
    if (boxes.some(box => box.right > edge + 1) && node.data.trim()) found.push(`cut off: ${node.data}`);
    const touches = last && Math.abs(last.box.right - boxes[0].left) < 2 && last.box.bottom > boxes[0].top + 4;
    const isMarked = node.parentElement.closest("mark") || last?.node.parentElement.closest("mark");
    if (touches && !isMarked && /[\\w%]$/.test(last.node.data) && /^[\\w+-]/.test(node.data))
      found.push(`runs together: ${last.node.data}${node.data}`);
    last = {node, box: boxes.at(-1)};
  }
  for (const image of page.images)
    if (image.getBoundingClientRect().right > width + 1) found.push(`cut off: ${image.alt}`);
  return found;
}
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  document.title = JSON.stringify(frames.map(each => faults(each.contentDocument)));
};
"""


def faults(pages, folder):
    """A list for each page, which is its HTML and the width of its window."""
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    frames = "".join(
        f'<iframe width="{width}" height="900" srcdoc="{html.escape(page)}"></iframe>' for page, width in pages
    )
    (file := folder / "frames.html").write_text(
        f'<meta charset="utf-8"><script>{CHECK}</script>{frames}', encoding="utf-8"
    )
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    done = subprocess.run([browser, *flags, file.as_uri()], capture_output=True, text=True, check=True, timeout=120)
    return json.loads(html.unescape(re.search(r"<title>(.*?)</title>", done.stdout, re.S)[1]))
