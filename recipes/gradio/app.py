"""A Gradio app that keeps each visitor's notes in the memory of its own process."""

import os

import gradio


def add(note: str, notes: list[str]) -> tuple[str, list[str]]:
    notes = [*notes, note]
    return f"GPU {os.environ['CUDA_VISIBLE_DEVICES']}: {', '.join(notes)}", notes


with gradio.Blocks(analytics_enabled=False) as app:
    note, notes, answer = gradio.Textbox(label="Note"), gradio.State([]), gradio.Textbox(label="Notes")
    note.submit(add, [note, notes], [answer, notes], api_name="add")

app.launch()
