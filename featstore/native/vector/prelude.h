// All that the vector code includes. An instruction set's kernels.cpp includes this before it
// changes the target, so that no shared inline function is compiled for that target.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>
#include <vector>

#include "crc_tables.h"
#include "kernels.h"
#include "lilcom/chunk.h"
#include "lilcom/lane_codes.h"
#include "lilcom/turns.h"
#include "precision/survey.h"
#include "rice/block.h"
#include "rice/chunk.h"
#include "rice/ones_table.h"
#include "rows/plan.h"
#include "scratch.h"
