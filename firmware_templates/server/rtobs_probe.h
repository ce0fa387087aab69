/* What the server finds out about the target itself. */
#ifndef RTOBS_PROBE_H
#define RTOBS_PROBE_H

#include <stdint.h>

/* A bit for each way in which arithmetic in the design's precision is not IEEE. */
uint32_t rtobs_probe_arithmetic(void);

/* Read the clock `count` times over. Store how far it rose, and how often it rose and fell. */
void rtobs_probe_clock(uint32_t count, uint32_t found[3]);

#endif
