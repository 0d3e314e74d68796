class Phone:
    pass
