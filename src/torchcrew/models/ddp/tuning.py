"""The numbers that the speed of the shared-memory path depends on, and its results do not."""

# The bytes that a rank hands over between two signals. Smaller chunks stay in the processor's
# cache, and larger ones cost fewer signals. A pair of ranks shares four chunks in all, and a
# larger group one for each rank and one more. Multiples of 64.
PAIR_CHUNK_BYTES = 512 << 10
CROWD_CHUNK_BYTES = 1 << 20

# How long a rank keeps asking the kernel for a peer's signal, yielding its core each time,
# before it sleeps. Waking a sleeping core takes about as long as adding up a chunk.
EAGER_SECONDS = 300e-6
