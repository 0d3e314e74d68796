import gc

from workbench.base.interrupts import stopping_on_interrupt


def main() -> None:
    gc.set_threshold(50_000)  # at the default of 700, a quarter of importing torch is a search for garbage
    with stopping_on_interrupt():  # already for the imports, which are most of a short command's time
        from workbench import cli

        cli.main()


if __name__ == "__main__":
    main()
