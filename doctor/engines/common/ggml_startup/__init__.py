"""The dry run of the engines that are built on ggml. The real program loads copies that have no values, on the CPU."""
