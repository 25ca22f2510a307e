# Appended to SGLang's pool_host/mha.py, in place of the CUDA kernels that copy pages between device and host.


def transfer_kv_per_layer_direct_pf_lf(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for src, dst in zip(src_ptrs, dst_ptrs, strict=False):
        dst[dst_indices] = src[src_indices // page_size, layer_id, src_indices % page_size]


def transfer_kv_all_layer_direct_lf_pf(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers = len(src_ptrs) // len(dst_ptrs)
    for i, src in enumerate(src_ptrs):
        dst_ptrs[i // layers][dst_indices // page_size, i % layers, dst_indices % page_size] = src[src_indices]
