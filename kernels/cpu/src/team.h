/* TEMPORARY ALIAS */
#pragma once
#include "parallel.h"
