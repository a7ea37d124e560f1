/* Looks at a region's pages as a peer does. */
#pragma once

#include "node.h"

#include <sys/mman.h>

enum { PAGE = 4096, READ_WRITE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };
/* What a region is filled with, and then whatever takes its addresses. */
enum { OLD = 'o', NEW = 'n' };

struct peer {
	struct node node;
	struct pair pair;
};

struct peer open_peer(void);
void close_peer(struct peer *peer);

/* Zeros, MAP_SHARED or MAP_PRIVATE. */
char *map_as(int sharing, size_t bytes);
/* Private memory, filled with `fill`: at `at` unless that is null, which must be free. */
char *map_filled(char *at, size_t bytes, char fill);
/* Fills memory with OLD, and registers it. */
struct ibv_mr *register_old(struct peer *peer, char *start, size_t bytes);
char peer_reads(struct peer *peer, struct ibv_mr *mr, size_t offset);
void peer_writes(struct peer *peer, struct ibv_mr *mr, size_t offset, char byte);

/* The region's byte at `offset` is the program's at `view`. */
#define is_seen_at(peer, mr, offset, view) check_byte(__FILE__, __LINE__, peer, mr, offset, view, true)
/* It is still OLD, and has nothing to do with the program's at `view`. */
#define is_apart_from(peer, mr, offset, view) check_byte(__FILE__, __LINE__, peer, mr, offset, view, false)
void check_byte(const char *file, int line, struct peer *peer, struct ibv_mr *mr, size_t offset,
		volatile char *view, bool is_seen);
