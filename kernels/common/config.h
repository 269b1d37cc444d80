// The constants that every variant has. A program's own are in its `config` header.
#pragma once

#include "args.h"

constexpr Form kForm = Form::XSPLIT_FORM;
enum class QueryType { kBfloat16, kFloat16, kEither };
constexpr QueryType kQueryType = QueryType::XSPLIT_QUERIES;
constexpr int kThreads = XSPLIT_THREADS;
constexpr int kBlocksPerSm = XSPLIT_BLOCKS_PER_SM;
constexpr int kRows = XSPLIT_ROWS;  // (query, head) pairs that a block holds
constexpr int kTile = XSPLIT_TILE;  // keys; splits begin at multiples of it
constexpr int kGap = XSPLIT_GAP;    // what beginning a request costs a block, in tiles
constexpr int kSpreadBytes = XSPLIT_SPREAD_BYTES;
constexpr bool kTakesGroups = XSPLIT_TAKES_GROUPS;
constexpr bool kFolds = kSpreadBytes > 0;
