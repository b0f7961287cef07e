"""Serve a tiny model: a linear one, which guesses x * y + x - y and cannot get the product right."""

from wire import serve

WEIGHTS = (0.9, -1.1)


def predict(point):
    return sum(weight * value for weight, value in zip(WEIGHTS, point, strict=True))


if __name__ == "__main__":
    serve("SERVER", predict)
