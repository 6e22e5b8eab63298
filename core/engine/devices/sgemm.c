/* Forwards MLX's float32 products to OpenBLAS, whose wheel prefixes its names. */
enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 };
void scipy_cblas_sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int, float, float *, int);
void scipy_cblas_sgemv(int, int, int, int, float, const float *, int, const float *, int, float, float *, int);

void cblas_sgemm(int order, int ta, int tb, int m, int n, int k, float alpha, const float *a, int lda,
                 const float *b, int ldb, float beta, float *c, int ldc) {
    if (order == ROW_MAJOR && m == 1 && k && ta == PLAIN && tb == TRANSPOSED)
        scipy_cblas_sgemv(order, PLAIN, n, k, alpha, b, ldb, a, 1, beta, c, 1);
    else
        scipy_cblas_sgemm(order, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
