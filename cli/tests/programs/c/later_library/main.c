/* A release of one of rdma-core's libraries that is later than any we know. */

void ibv_alloc_pd(void) {}
void ibv_wc_status_str(void) {}
void ibv_teleport(void) {}
void ibv_untangle_qp(void) {}
