//! Runs attnc modules through CUDA or on CPU workers.
