"""What a run tells its user: TensorBoard, the console, the profiler and the debugger."""
