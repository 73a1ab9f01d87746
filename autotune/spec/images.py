"""The images that our own loop gives a vision-language model."""

from autotune.spec.data import Data


class Images(Data):
    """The images of one sample. The probe works them out once, from the job and from the model's own code."""

    count: int
    width: int  # as the tower takes it, which may differ from what the job asks for
    height: int
    tokens: int  # the placeholders of one image

    @property
    def length(self) -> int:
        """The tokens that they take of a sequence, in which one token of text goes before each."""
        return self.count * (self.tokens + 1)

    @property
    def shortest_sequence(self) -> int:
        """The least `seq_len` that holds them, and one token of text after the last."""
        return self.length + 1
