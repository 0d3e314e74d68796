def on_phone():
    pass
