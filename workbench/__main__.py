from workbench.base.interrupts import stopping_on_interrupt
from workbench.base.quiet import collect_seldom, quick_exit


def main() -> None:
    collect_seldom()
    with quick_exit(), stopping_on_interrupt():  # already for the imports, which are most of a short command's time
        from workbench import cli

        cli.main()


if __name__ == "__main__":
    main()
