"""Turn a detector's int8 logits into scores and drop the low ones, in one pass over memory."""

import numpy as np

import quantal as qt

MODEL_OUTPUT = qt.QParams("int8", scale=0.0625, zero_point=40)  # Or model.params[model.outputs[0]], from qt.load.


@qt.fuse
def compute_scores(logits, threshold):
    score = qt.logistic(logits)
    return qt.where(score >= threshold, score, 0)


def main():
    codes = np.full((1917, 90), -100, np.int8)  # A logit for each anchor and class, as the model outputs them.
    codes[[7, 300, 1500], [0, 17, 2]] = 90, 45, 60

    scores = compute_scores(qt.QTensor(codes, MODEL_OUTPUT), 0.6)

    for anchor, label in np.argwhere(scores):
        print(f"anchor {anchor}: class {label}, score {scores[anchor, label]:.3f}")


if __name__ == "__main__":
    main()
