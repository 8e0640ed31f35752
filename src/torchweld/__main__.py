"""``python -m torchweld``."""

from torchweld.cli import main

if __name__ == "__main__":
    main()
