// Every constant of the timeline, for the 910B1, with its source. One that nobody has published is a range.
//
//   reference    asc-devkit, docs/zh/api: the appendices on the rates of cube and vector instructions
//   copy         asc-devkit, examples/01_simd_cpp_api/05_best_practices: data_copy, and its times on an Atlas A2
//   matmul       the same folder: matmul_basic_api_high_performance
//   MindStudio   msopmodeling 1.0.9, tilesim/core/config/arc_config/910B1
//   fitted       chosen to match that example's times
#pragma once

#include <cstdint>

namespace npu_sim {

enum End { kKind, kHarsh, kEnds };

constexpr double kCyclesPerMicrosecond = 1850;  // MindStudio
constexpr unsigned kQueueDepth = 32;            // of MTE1. matmul
constexpr unsigned kCyclesPerFloatTile = 4;     // of the cube, which takes one for a 16-bit tile. MindStudio

// The replay's own grain, which is not the chip's.
constexpr uint64_t kTurnBytes = 4096;   // DMAs take turns at shared memory in pieces of about this
constexpr uint64_t kSectorBytes = 128;  // what L2 holds is remembered in pieces of this

constexpr double FromGbPerSecond(double rate) {
    return rate * 1000 / kCyclesPerMicrosecond;
}

// Times are cycles, and rates are bytes a cycle.
struct Rates {
    End end;

    constexpr double Between(double kind, double harsh) const { return end == kKind ? kind : harsh; }

    // clang-format off
    // The scalar unit. The model sees only its calls of AscendC, so each is charged for the arithmetic around it.
    double issue          = Between(5, 20);     // of an instruction. matmul spends 5 on a call, and copy at most 20
    double issueSync      = Between(2, 5);      // of an event, flag or barrier. Assumed; matmul's 5 bounds it
    double readIndex      = Between(40, 100);   // a length, block id, slot or position, and what follows from it. Assumed
    double flagLatency    = Between(200, 600);  // from one core to another. Assumed
    double memoryLatency  = Between(200, 900);  // after a DMA's last byte, and of a miss in the scalar cache. Assumed
    double otherQueues    = Between(32, 16);    // the depth of the other pipes' queues. Assumed

    // The cube takes one cycle for a tile (reference).
    double multiplyStart  = 10;                 // fitted to matmul's cube time
    double toL0a          = 256;                // reference
    double toL0b          = 128;                // reference
    double loadStart      = 22;                 // of a load into L0. Fitted to matmul's MTE1 time

    // The vector unit takes one cycle for a repeat (reference).
    double slowRepeat     = 2;                  // reference
    double reduction      = 7;                  // reference
    double gathered       = 1.0 / 5;            // for an element. reference
    double vectorLatency  = 30;                 // until a result can be used. Typical of MindStudio's 24 to 46

    // One core's DMA.
    double leastTransfer  = 20;                 // fitted to copy's transfers of one row
    double hbmToL1        = FromGbPerSecond(135);               // MindStudio
    double hbmToUb        = FromGbPerSecond(101);               // MindStudio
    double l2ToL1         = FromGbPerSecond(221);               // MindStudio
    double l2ToUb         = FromGbPerSecond(137);               // MindStudio
    double fromUb         = FromGbPerSecond(93);                // MindStudio
    double fromL0c        = FromGbPerSecond(Between(237, 70));  // 128 bytes a cycle, assumed; MindStudio and matmul

    // What all cores share.
    double hbm            = FromGbPerSecond(1600);              // MindStudio's 1617 to 1648, rounded down
    double l2             = FromGbPerSecond(5200);              // copy, which only reads
    double l2Writes       = Between(0, 1);      // how much of a write counts against that. Assumed: none, or all
    double l2Bytes        = 192 << 20;                          // copy
    double burstBytes     = 512;                // HBM serves a row in bursts of this, the alignment that copy advises
    double burstToL1      = 70;                 // bytes that a burst wastes. Fitted to copy's rows of 128 and 512 bytes
    double burstElsewhere = 30;                 // fitted to copy's rows of 128 and 2048 bytes
    double misalignedRow  = 512;                // bytes wasted by a row off 32 bytes. Fitted to copy's odd widths
    // clang-format on
};

}  // namespace npu_sim
