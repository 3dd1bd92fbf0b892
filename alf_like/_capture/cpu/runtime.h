// What all graphs of a process share. Each kernel gets it as `runtime`.

typedef void (*Runtime)(long, long, long, float *, float *, float *, float *, const long *);
