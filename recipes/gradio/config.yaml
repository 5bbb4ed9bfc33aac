upstreams:
  app:
    preset: gradio
    command: python app.py
