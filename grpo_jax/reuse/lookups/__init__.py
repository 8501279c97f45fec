"""Makes the reads that the model would have made next, at any turn of a conversation.

A read is useful if the model would have made it before its next write, and wasted otherwise.

    values.py        finds the values in a message, and where each one stands
    sketch.py        reduces a conversation to its shape, with a number in place of each value
    candidates.py    learns where arguments come from, and lists the reads that a state allows
    policy.py        predicts which candidates are useful
    calibration.py   sets the thresholds that keep the waste budget
    conversation.py  chooses one turn's reads, and guards against loops
    pool.py          `Lookups`, which the engine calls: it proposes, audits, learns and stores

Everything after `sketch.py` sees only sketches. So what is learned holds no one's values, and a
proposed read can only be made of values from the present conversation.
"""
