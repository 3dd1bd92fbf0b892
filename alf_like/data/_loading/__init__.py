"""Reads batches of supervised samples, epoch by epoch, here or in workers."""
