/* One unit, as mingw-w64's wdm.h defines functions that would be defined twice in two. */
#include "card.c"
#include "driver.c"
#include "irps.c"
#include "locks.c"
#include "memory.c"
#include "programs.c"
#include "sound.c"
