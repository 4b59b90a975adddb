// The function constants that several headers use. The build gives the host their indices.

#pragma once

#include "common.h"

constant bool use_partitioning [[function_constant(10)]]; // tiles may be split
constant bool use_requested_splits [[function_constant(11)]];
constant bool use_cu_seqlens [[function_constant(12)]];
constant bool use_work_list [[function_constant(13)]];
constant int part_groups [[function_constant(14)]]; // a power of two, up to a simdgroup's lanes
constant bool use_lse [[function_constant(15)]];
constant int sequences_per_lane [[function_constant(16)]]; // of a batch that plans itself
constant bool use_query_range [[function_constant(17)]];   // the call is cut into pieces
constant bool use_sinks [[function_constant(22)]];
constant bool use_tree_mask [[function_constant(23)]];
constant int mask_type [[function_constant(25)]]; // a MaskType
constant int key_span [[function_constant(26)]];  // as SelectionParams::span
constant bool use_mask [[function_constant(27)]]; // a buffer's condition must be a bool
constant bool use_key_indices [[function_constant(28)]];
constant bool use_block_table [[function_constant(30)]];
constant bool use_block_ids [[function_constant(31)]];
constant bool use_cyclic_window [[function_constant(32)]];
constant bool use_beams [[function_constant(33)]];
constant int key_pack [[function_constant(40)]];       // CacheLayout::pack
constant int key_load_bytes [[function_constant(41)]]; // the widest load that the strides allow
constant int value_load_bytes [[function_constant(42)]];
constant bool use_value_quads [[function_constant(43)]]; // one load takes a dim of four tokens
constant bool use_key_scales [[function_constant(44)]];  // an array of them, not one value
constant bool use_value_scales [[function_constant(45)]];
constant int query_load_bytes [[function_constant(46)]];
constant bool use_queries [[function_constant(50)]];
constant bool use_keys [[function_constant(51)]];
constant bool use_values [[function_constant(52)]];
constant bool use_places [[function_constant(53)]];
constant bool use_rope_freqs [[function_constant(54)]];
