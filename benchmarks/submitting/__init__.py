"""The parts of submit.py and crowd.py."""
