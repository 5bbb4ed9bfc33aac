"""Adds three notes through Gradio's own client."""

import sys

from gradio_client import Client

client = Client(f"http://{sys.argv[1]}", verbose=False, analytics_enabled=False)
for note in ("one", "two", "three"):
    print(client.predict(note, api_name="/add"))
client.close()
