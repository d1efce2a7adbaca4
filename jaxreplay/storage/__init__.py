"""The arrays inside a buffer, ring or pool, and the code that writes and reads them.

- A *store* is a `Buffer`, a `Ring` or a `Pool`.
- A *stream* is one environment's transitions, in the order in which they were added.
- A *slot* is a position in an environment's circular array.
- A *rank* is a transition's position among those stored in its environment. The oldest has rank 0.
"""
