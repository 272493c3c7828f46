"""The loss scale of Micikevicius et al., "Mixed Precision Training", made dynamic."""

START = 2.0**15
PATIENCE = 500


class LossScale:
    def __init__(self, precision):
        self.dynamic = precision == "float16"
        self.value = START if self.dynamic else 1.0
        self.streak = 0

    def fall(self):
        self.value /= 2
        self.streak = 0

    def succeed(self):
        self.streak += 1
        if self.dynamic and self.streak == PATIENCE:
            self.value *= 2
            self.streak = 0

    def state(self):
        return {"value": self.value, "streak": self.streak}

    def restore(self, state):
        self.value, self.streak = state["value"], state["streak"]
