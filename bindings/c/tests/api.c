// One of three ranks, on hosts of two and one, that call every function rightly and wrongly.

#define _POSIX_C_SOURCE 200809L

#include <math.h>
#include <semaphore.h>
#include <sirtaki.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static sirtaki_world *world;
static int rank = -1;

static void require(bool holds, const char *what, int line) {
    if (!holds) {
        fprintf(stderr, "rank %d, line %d: %s; the last error: %s\n", rank, line, what, sirtaki_error_message());
        _Exit(EXIT_FAILURE);
    }
}

#define CHECK(condition) require(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == SIRTAKI_OK)
#define FAILS(call, kind, text) CHECK((call) == SIRTAKI_ERROR_##kind && strstr(sirtaki_error_message(), text))
#define IS_NULL(call, name) FAILS(call, MISUSE, "`" name "` is a null pointer")
#define HOLDS(data, type, ...) CHECK(!memcmp(data, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})))
#define OPTIONS(...) (&(sirtaki_options){.size = sizeof(sirtaki_options), __VA_ARGS__})

static void start_fails(const char *variable, const char *value, sirtaki_status status, const char *text) {
    char *before = strdup(getenv(variable));
    setenv(variable, value, 1);
    sirtaki_world *none = (sirtaki_world *)&none;
    CHECK(sirtaki_init(&none) == status && strstr(sirtaki_error_message(), text) && !none);
    setenv(variable, before, 1);
    free(before);
}

static void starting(void) {
    CHECK(*sirtaki_version() && !*sirtaki_error_message() && sirtaki_error_rank() == -1);
    IS_NULL(sirtaki_init(NULL), "world");
    start_fails("SIRTAKI_SIZE", "three", SIRTAKI_ERROR_CONFIG, "SIRTAKI_SIZE: \"three\"");
    start_fails("SIRTAKI_TOKEN", "another job's", SIRTAKI_ERROR_STARTUP, "could not join");
    OK(sirtaki_init(&world));
    OK(sirtaki_rank(world, &rank));
    CHECK(rank == atoi(getenv("SIRTAKI_RANK")));

    int place[5];
    const int expected[3][5] = {{3, 0, 2, 0, 2}, {3, 1, 2, 0, 1}, {3, 0, 1, 1, 2}};
    OK(sirtaki_size(world, &place[0]));
    OK(sirtaki_local_rank(world, &place[1]));
    OK(sirtaki_local_size(world, &place[2]));
    OK(sirtaki_cross_rank(world, &place[3]));
    OK(sirtaki_cross_size(world, &place[4]));
    CHECK(!memcmp(place, expected[rank], sizeof place));
    IS_NULL(sirtaki_rank(NULL, place), "world");
    IS_NULL(sirtaki_size(world, NULL), "size");
}

// The ranks' elements are `a`, `b` and `c`.
#define REDUCES(type, dtype, op, options, a, b, c, expected)       \
    do {                                                           \
        type data[] = {(type[]){a, b, c}[rank], 7};                \
        OK(sirtaki_allreduce(world, data, 1, dtype, op, options)); \
        HOLDS(data, type, expected, 7);                            \
    } while (0)

static void reductions(void) {
    REDUCES(uint8_t, SIRTAKI_BOOL, SIRTAKI_SUM, NULL, 1, 0, 1, 1);
    REDUCES(uint8_t, SIRTAKI_UINT8, SIRTAKI_MAX, NULL, 1, UINT8_MAX, 2, UINT8_MAX);
    REDUCES(uint16_t, SIRTAKI_UINT16, SIRTAKI_MAX, NULL, 1, UINT16_MAX, 2, UINT16_MAX);
    REDUCES(uint32_t, SIRTAKI_UINT32, SIRTAKI_MAX, NULL, 1, UINT32_MAX, 2, UINT32_MAX);
    REDUCES(uint64_t, SIRTAKI_UINT64, SIRTAKI_MAX, NULL, 1, UINT64_MAX, 2, UINT64_MAX);
    REDUCES(int8_t, SIRTAKI_INT8, SIRTAKI_MIN, NULL, 1, -1, 2, -1);
    REDUCES(int16_t, SIRTAKI_INT16, SIRTAKI_MIN, NULL, 1, -1, 2, -1);
    REDUCES(int32_t, SIRTAKI_INT32, SIRTAKI_AVERAGE, NULL, 1, -9, 1, -2);
    REDUCES(int64_t, SIRTAKI_INT64, SIRTAKI_MIN, NULL, 1, -1, 2, -1);
    REDUCES(uint16_t, SIRTAKI_FLOAT16, SIRTAKI_SUM, NULL, 0x3c00, 0x3c00, 0x3c00, 0x4200);
    REDUCES(uint16_t, SIRTAKI_BFLOAT16, SIRTAKI_SUM, NULL, 0x3f80, 0x3f80, 0x3f80, 0x4040);
    REDUCES(float, SIRTAKI_FLOAT32, SIRTAKI_PRODUCT, NULL, 2, 3, 0.25, 1.5);
    REDUCES(double, SIRTAKI_FLOAT64, SIRTAKI_ADASUM, NULL, 2, 4, 5, 4);

    const double two = 2, ten = 10;
    REDUCES(double, SIRTAKI_FLOAT64, SIRTAKI_PRODUCT, OPTIONS(.prescale = &two, .postscale = &ten), 1, 2, 3, 480);
    const sirtaki_compression half = SIRTAKI_COMPRESSION_FLOAT16, brain = SIRTAKI_COMPRESSION_BFLOAT16;
    REDUCES(float, SIRTAKI_FLOAT32, SIRTAKI_SUM, OPTIONS(.compression = half), 2051, 0, 0, 2052);
    REDUCES(float, SIRTAKI_FLOAT32, SIRTAKI_SUM, OPTIONS(.compression = brain), 2051, 0, 0, 2048);
    OK(sirtaki_allreduce(world, NULL, 0, SIRTAKI_FLOAT32, SIRTAKI_SUM, NULL));
}

static void collectives(bool is_async) {
    int32_t sum = rank, copy = rank, rows[3][2] = {{rank, 10}, {rank, 20}, {rank, 30}};
    const size_t splits[] = {2, 0, 1};
    const sirtaki_dtype type = SIRTAKI_INT32;
    sirtaki_result *gathered, *scattered, *uneven, *even;
    if (is_async) {
        sirtaki_request *requests[7];
        OK(sirtaki_allreduce_async(world, &sum, 1, type, SIRTAKI_SUM, NULL, &requests[0]));
        OK(sirtaki_broadcast_async(world, &copy, 1, type, 2, NULL, &requests[1]));
        OK(sirtaki_allgather_async(world, rows, rank, 2, type, NULL, &gathered, &requests[2]));
        OK(sirtaki_reducescatter_async(world, rows, 2, 2, type, SIRTAKI_SUM, NULL, &scattered, &requests[3]));
        OK(sirtaki_alltoall_async(world, rows, 3, 2, type, splits, NULL, &uneven, &requests[4]));
        OK(sirtaki_alltoall_async(world, rows, 3, 2, type, NULL, NULL, &even, &requests[5]));
        OK(sirtaki_barrier_async(world, NULL, &requests[6]));
        for (int i = 6; i >= 0; i--) {
            OK(sirtaki_wait(&requests[i]));
            CHECK(!requests[i]);
        }
    } else {
        OK(sirtaki_allreduce(world, &sum, 1, type, SIRTAKI_SUM, NULL));
        OK(sirtaki_broadcast(world, &copy, 1, type, 2, NULL));
        OK(sirtaki_allgather(world, rows, rank, 2, type, NULL, &gathered));
        OK(sirtaki_reducescatter(world, rows, 2, 2, type, SIRTAKI_SUM, NULL, &scattered));
        OK(sirtaki_alltoall(world, rows, 3, 2, type, splits, NULL, &uneven));
        OK(sirtaki_alltoall(world, rows, 3, 2, type, NULL, NULL, &even));
        OK(sirtaki_barrier(world, NULL));
    }
    CHECK(sum == 3 && copy == 2 && gathered->rows == 3 && even->rows == 3);
    HOLDS(gathered->data, int32_t, 1, 10, 2, 10, 2, 20);
    HOLDS(gathered->splits, size_t, 0, 1, 2);
    HOLDS(even->data, int32_t, 0, 10 + 10 * rank, 1, 10 + 10 * rank, 2, 10 + 10 * rank);
    HOLDS(uneven->splits, size_t, splits[rank], splits[rank], splits[rank]);
    CHECK(uneven->rows == 3 * splits[rank] && scattered->rows == (rank < 2) && !scattered->splits);
    if (rank < 2) {
        HOLDS(scattered->data, int32_t, 3, 30 + 30 * rank);
    } else {
        CHECK(!scattered->data);
        HOLDS(uneven->data, int32_t, 0, 30, 1, 30, 2, 30);
    }
    sirtaki_result *results[] = {gathered, scattered, uneven, even, NULL};
    for (int i = 0; i < 5; i++) {
        OK(sirtaki_result_free(results[i]));
    }
}

static void into_given_memory(void) {
    int32_t own[] = {rank, rank + 10, rank + 20}, out[6] = {0};
    OK(sirtaki_allgather_into(world, own, 1, 2, SIRTAKI_INT32, NULL, out, 3, NULL));
    HOLDS(out, int32_t, 0, 10, 1, 11, 2, 12);
    OK(sirtaki_allgather_into(world, own, rank, 1, SIRTAKI_INT32, (size_t[]){0, 1, 2}, out, 3, NULL));
    HOLDS(out, int32_t, 1, 2, 12, 11);
    OK(sirtaki_reducescatter_into(world, own, 3, 1, SIRTAKI_INT32, SIRTAKI_SUM, out, 1, NULL));
    HOLDS(out, int32_t, 3 + 30 * rank, 2);
    OK(sirtaki_alltoall_into(world, own, 3, 1, SIRTAKI_INT32, NULL, NULL, out, 3, NULL));
    HOLDS(out, int32_t, 10 * rank, 10 * rank + 1, 10 * rank + 2, 11);
    const size_t to_first[] = {2, 0, 0}, each = rank ? 0 : 2, received[] = {each, each, each};
    OK(sirtaki_alltoall_into(world, own, 3, 1, SIRTAKI_INT32, to_first, received, out, 3 * each, NULL));
    if (rank == 0) HOLDS(out, int32_t, 0, 10, 1, 11, 2, 12);

    const sirtaki_options *named = OPTIONS(.name = "into");
    FAILS(sirtaki_allgather_into(world, own, 1, 2, SIRTAKI_INT32, NULL, out, 2, named), MISUSE, "has 4 elements");
    FAILS(sirtaki_allgather_into(world, out + 2, 1, 1, SIRTAKI_INT32, NULL, out, 3, named), MISUSE, "overlap");
    FAILS(sirtaki_alltoall_into(world, own, 3, 1, SIRTAKI_INT32, to_first, NULL, out, 3, named), MISUSE, "null");
    FAILS(sirtaki_alltoall_into(world, own, 3, 1, SIRTAKI_INT32, to_first, to_first, out, 2, named), MISMATCH, "expects");
}

static void with_a_root(void) {
    int32_t own[] = {rank, rank + 10, rank + 20};
    sirtaki_result *result;
    OK(sirtaki_gather(world, own, rank, 1, SIRTAKI_INT32, 1, NULL, &result));
    CHECK(result->rows == (rank == 1 ? 3 : 0));
    if (rank == 1) HOLDS(result->data, int32_t, 1, 2, 12);
    OK(sirtaki_result_free(result));
    OK(sirtaki_scatter(world, rank == 2 ? own : NULL, rank == 2 ? 3 : 0, 1, SIRTAKI_INT32, 2, NULL, NULL, &result));
    CHECK(result->rows == 1);
    HOLDS(result->data, int32_t, 2 + 10 * rank);
    OK(sirtaki_result_free(result));
    OK(sirtaki_reduce(world, own, 2, SIRTAKI_INT32, SIRTAKI_SUM, 1, NULL));
    HOLDS(own, int32_t, rank == 1 ? 3 : rank, rank == 1 ? 33 : rank + 10, rank + 20);
    FAILS(sirtaki_reduce(world, own, 2, SIRTAKI_INT32, SIRTAKI_SUM, 3, NULL), MISUSE, "rank 3");
}

static void without_waiting(void) {
    int32_t own[] = {rank, rank + 10, rank + 20}, all[3], share, mixed[3], sum = 1;
    sirtaki_result *gathered, *scattered;
    sirtaki_request *it[6];
    OK(sirtaki_allgather_into_async(world, own, 1, 1, SIRTAKI_INT32, NULL, all, 3, NULL, &it[0]));
    OK(sirtaki_reducescatter_into_async(world, own, 3, 1, SIRTAKI_INT32, SIRTAKI_SUM, &share, 1, NULL, &it[1]));
    OK(sirtaki_alltoall_into_async(world, own, 3, 1, SIRTAKI_INT32, NULL, NULL, mixed, 3, NULL, &it[2]));
    OK(sirtaki_reduce_async(world, &sum, 1, SIRTAKI_INT32, SIRTAKI_SUM, 0, NULL, &it[3]));
    OK(sirtaki_gather_async(world, own, 1, 1, SIRTAKI_INT32, 0, NULL, &gathered, &it[4]));
    OK(sirtaki_scatter_async(world, own, 3, 1, SIRTAKI_INT32, 0, NULL, NULL, &scattered, &it[5]));
    for (int i = 0; i < 6; i++) {
        OK(sirtaki_wait(&it[i]));
    }
    HOLDS(all, int32_t, 0, 1, 2);
    HOLDS(mixed, int32_t, 10 * rank, 10 * rank + 1, 10 * rank + 2);
    HOLDS(scattered->data, int32_t, 10 * rank);
    CHECK(share == 3 + 30 * rank && sum == (rank ? 1 : 3) && gathered->rows == (rank ? 0 : 3));
    OK(sirtaki_result_free(gathered));
    OK(sirtaki_result_free(scattered));
}

static sem_t arrival;

static void arrived(void *request) {
    OK(sirtaki_wait(request));
    sem_post(&arrival);
}

static void messages(void) {
    const int next = (rank + 1) % 3, previous = (rank + 2) % 3;
    int32_t own[] = {rank, rank + 10}, got[2];
    int sender = -1;
    sirtaki_request *request;
    sem_init(&arrival, 0, 0);
    OK(sirtaki_recv_async(world, got, 2, SIRTAKI_INT32, SIRTAKI_ANY_RANK, 5, NULL, &sender, &request));
    FAILS(sirtaki_send(world, got, 1, SIRTAKI_INT32, next, 5, NULL), MISUSE, "overlaps one of recv from any rank");
    IS_NULL(sirtaki_on_done(request, NULL, NULL), "callback");
    OK(sirtaki_on_done(request, arrived, &request));
    OK(sirtaki_send(world, own, 2, SIRTAKI_INT32, next, 5, NULL));
    sem_wait(&arrival);
    CHECK(sender == previous && !request);
    HOLDS(got, int32_t, previous, previous + 10);

    OK(sirtaki_send_async(world, own, 2, SIRTAKI_INT32, next, 6, NULL, &request));
    FAILS(sirtaki_recv(world, got, 1, SIRTAKI_INT32, previous, 6, NULL, NULL), MISMATCH, "expects 1 elements");
    FAILS(sirtaki_wait(&request), MISMATCH, "sends 2 elements");
    // These take no place among the operations without a name.
    if (rank == 0) {
        FAILS(sirtaki_send(world, own, 2, SIRTAKI_INT32, 3, 0, NULL), MISUSE, "no rank 3");
        IS_NULL(sirtaki_recv(world, NULL, 2, SIRTAKI_INT32, 1, 0, NULL, NULL), "data");
    }
}

// In the reverse order of the ranks.
static int exchange(void *fails, const void *own, void *all, size_t bytes) {
    sirtaki_result *result;
    if (fails) return 7;
    OK(sirtaki_allgather(world, own, 1, bytes, SIRTAKI_UINT8, NULL, &result));
    for (int i = 0; i < 3; i++) {
        memcpy((char *)all + i * bytes, (char *)result->data + (2 - i) * bytes, bytes);
    }
    return sirtaki_result_free(result);
}

static void through_an_exchange(void) {
    sirtaki_world *reversed;
    IS_NULL(sirtaki_init_through(0, 1, NULL, NULL, &reversed), "exchange");
    FAILS(sirtaki_init_through(0, 3, exchange, &rank, &reversed), STARTUP, "`exchange` returned 7");
    OK(sirtaki_init_through(2 - rank, 3, exchange, NULL, &reversed));
    int32_t own = rank;
    OK(sirtaki_broadcast(reversed, &own, 1, SIRTAKI_INT32, 0, NULL));
    CHECK(own == 2);
    OK(sirtaki_finalize(reversed));
}

static void requests(void) {
    int32_t count = 1, other = 1;
    sirtaki_request *request = NULL, *second;
    const sirtaki_options *late = OPTIONS(.name = "late");
    bool is_done = true;
    if (rank == 0) {
        OK(sirtaki_allreduce_async(world, &count, 1, SIRTAKI_INT32, SIRTAKI_SUM, late, &request));
        OK(sirtaki_test(&request, &is_done));
        CHECK(!is_done);
        OK(sirtaki_wait_timeout(&request, 0.02, &is_done));
        FAILS(sirtaki_wait_timeout(&request, -1, &is_done), MISUSE, "-1 seconds");
        FAILS(sirtaki_wait_timeout(&request, NAN, &is_done), MISUSE, "NaN seconds");
        IS_NULL(sirtaki_test(&request, NULL), "is_done");
        second = request;
        FAILS(sirtaki_allreduce_async(world, &other, 1, SIRTAKI_INT32, SIRTAKI_SUM, late, &second), MISUSE,
              "in flight");
        CHECK(!is_done && request && !second);
    }
    OK(sirtaki_barrier(world, NULL));
    if (rank != 0) {
        OK(sirtaki_allreduce_async(world, &count, 1, SIRTAKI_INT32, SIRTAKI_SUM, late, &request));
    }
    do {
        OK(sirtaki_test(&request, &is_done));
    } while (!is_done);
    CHECK(count == 3 && !request);
    IS_NULL(sirtaki_wait(&request), "*request");
    IS_NULL(sirtaki_wait(NULL), "request");

    OK(sirtaki_allreduce_async(world, &count, rank == 2, SIRTAKI_INT32, SIRTAKI_SUM, late, &request));
    FAILS(sirtaki_wait_timeout(&request, INFINITY, &is_done), MISMATCH, "allreduce \"late\" failed: shapes differ");
    CHECK(is_done && !request && count == 3);
}

static void process_sets(void) {
    sirtaki_process_set *set;
    IS_NULL(sirtaki_process_set_create(NULL, &rank, 1, &set), "world");
    IS_NULL(sirtaki_process_set_create(world, NULL, 1, &set), "ranks");
    IS_NULL(sirtaki_process_set_create(world, &rank, 1, NULL), "set");
    FAILS(sirtaki_process_set_create(world, &rank, 0, &set), MISUSE, "empty");
    FAILS(sirtaki_process_set_create(world, &rank, SIZE_MAX, &set), MISUSE, "`ranks` cannot have");
    FAILS(sirtaki_process_set_create(world, (int[]){-1}, 1, &set), MISUSE, "no rank -1");
    FAILS(sirtaki_process_set_create(world, (int[]){3}, 1, &set), MISUSE, "no rank 3");
    OK(sirtaki_process_set_free(set));

    int position, size;
    OK(sirtaki_process_set_create(world, (int[]){2, 0}, 2, &set));
    OK(sirtaki_process_set_rank(set, &position));
    OK(sirtaki_process_set_size(set, &size));
    CHECK(size == 2 && position == (rank == 1 ? -1 : rank / 2));
    IS_NULL(sirtaki_process_set_rank(NULL, &position), "set");
    IS_NULL(sirtaki_process_set_size(set, NULL), "size");
    if (rank == 1) {
        FAILS(sirtaki_barrier(world, OPTIONS(.process_set = set)), MISUSE, "is not in the process set");
    } else {
        REDUCES(int32_t, SIRTAKI_INT32, SIRTAKI_SUM, OPTIONS(.process_set = set), 1, 2, 4, 5);
    }

    sirtaki_world *other;
    OK(sirtaki_init(&other));
    FAILS(sirtaki_barrier(other, OPTIONS(.process_set = set)), MISUSE, "another world");
    OK(sirtaki_finalize(other));
    OK(sirtaki_process_set_free(set));
}

static void joining(void) {
    int last = -1;
    IS_NULL(sirtaki_join(world, NULL), "last_rank");
    IS_NULL(sirtaki_join(NULL, &last), "world");
    if (rank == 1) {
        REDUCES(int32_t, SIRTAKI_INT32, SIRTAKI_SUM, NULL, 1, 2, 4, 2);
        OK(sirtaki_join(world, &last));
    } else {
        sirtaki_request *request;
        OK(sirtaki_join_async(world, &last, &request));
        OK(sirtaki_wait(&request));
    }
    CHECK(last == 1);
}

static sirtaki_status sum_with(const void *options) {
    int32_t count = 1;
    return sirtaki_allreduce(world, &count, 1, SIRTAKI_INT32, SIRTAKI_SUM, options);
}

static void wrong_arguments(void) {
    int32_t data[3] = {2};
    const sirtaki_dtype type = SIRTAKI_INT32;
    sirtaki_result *result = (sirtaki_result *)&result;
    IS_NULL(sirtaki_allreduce(NULL, data, 1, type, SIRTAKI_SUM, NULL), "world");
    IS_NULL(sirtaki_allreduce(world, NULL, 1, type, SIRTAKI_SUM, NULL), "data");
    IS_NULL(sirtaki_allreduce_async(world, data, 1, type, SIRTAKI_SUM, NULL, NULL), "request");
    IS_NULL(sirtaki_allgather(world, data, 1, 1, type, NULL, NULL), "result");
    IS_NULL(sirtaki_reducescatter(world, data, 1, 1, type, SIRTAKI_SUM, NULL, NULL), "result");
    IS_NULL(sirtaki_alltoall(world, data, 3, 1, type, NULL, NULL, NULL), "result");
    IS_NULL(sirtaki_barrier(NULL, NULL), "world");
    FAILS(sirtaki_allreduce(world, data, 1, SIRTAKI_SUM, type, NULL), MISUSE, "101 is not a sirtaki_dtype");
    FAILS(sirtaki_allreduce(world, data, 1, type, -5, NULL), MISUSE, "-5 is not a sirtaki_op");
    FAILS(sirtaki_allreduce(world, data, 1, type, SIRTAKI_ADASUM, NULL), MISUSE, "Adasum takes floats");
    FAILS(sirtaki_allreduce(world, data, 4, SIRTAKI_BOOL, SIRTAKI_MAX, NULL), MISUSE, "0 or 1");
    FAILS(sirtaki_allreduce(world, data, SIZE_MAX, SIRTAKI_UINT8, SIRTAKI_SUM, NULL), MISUSE, "too large");
    FAILS(sirtaki_broadcast(world, data, 1, type, -1, NULL), MISUSE, "no rank -1");
    FAILS(sirtaki_broadcast(world, data, 1, type, 3, NULL), MISUSE, "rank 3, is not among");
    FAILS(sirtaki_allgather(world, data, SIZE_MAX / 2, 4, type, NULL, &result), MISUSE, "too large");
    CHECK(!result);
    FAILS(sirtaki_alltoall(world, data, 2, 1, type, NULL, NULL, &result), MISUSE, "2 rows do not divide");
    FAILS(sirtaki_alltoall(world, data, 3, 1, type, (size_t[]){2, 2, 2}, NULL, &result), MISUSE, "add up to more");

    FAILS(sum_with(&(sirtaki_options){.name = "no size"}), MISUSE, "`options->size` is 0");
    FAILS(sum_with((char *)OPTIONS(.name = "") + 1), MISUSE, "`options` is not aligned");
    FAILS(sum_with(OPTIONS(.name = "\xff")), MISUSE, "not UTF-8");
    FAILS(sum_with(OPTIONS(.compression = 9)), MISUSE, "9 is not a sirtaki_compression");
    FAILS(sum_with(OPTIONS(.prescale = &(double){NAN})), MISUSE, "finite");
    FAILS(sum_with(OPTIONS(.place = 9)), MISUSE, "9 is not a sirtaki_place");
    FAILS(sum_with(OPTIONS(.place = SIRTAKI_PLACE_CUDA)), UNSUPPORTED, "CUDA");

    struct {
        sirtaki_options known;
        size_t added;
    } newer = {{.size = sizeof newer}, 0};
    OK(sum_with(&newer));
    newer.added = 1;
    FAILS(sum_with(&newer), UNSUPPORTED, "newer than libsirtaki");
}

static void shared_memory(void) {
    int32_t data[4] = {rank, rank, rank, rank};
    sirtaki_request *first, *second;
    sirtaki_result *gathered;
    OK(sirtaki_allreduce_async(world, data, 3, SIRTAKI_INT32, SIRTAKI_SUM, OPTIONS(.name = "first"), &first));
    FAILS(sirtaki_broadcast(world, data + 2, 2, SIRTAKI_INT32, 0, NULL), MISUSE, "overlaps one of allreduce \"first\"");
    FAILS(sirtaki_allgather(world, data, 1, 1, SIRTAKI_INT32, NULL, &gathered), MISUSE, "overlaps");
    OK(sirtaki_allreduce_async(world, data, 3, SIRTAKI_INT32, SIRTAKI_SUM, NULL, &second));
    OK(sirtaki_broadcast(world, data + 3, 1, SIRTAKI_INT32, 2, NULL));
    OK(sirtaki_wait(&second));
    OK(sirtaki_wait(&first));
    HOLDS(data, int32_t, 9, 9, 9, 2);
    OK(sirtaki_broadcast(world, data + 2, 2, SIRTAKI_INT32, 0, NULL));
}

static void shared_tensors(void) {
    enum { LEN = 100000 };
    sirtaki_result *tensor;
    FAILS(sirtaki_shared_tensor(world, (size_t)1 << 46, SIRTAKI_UINT8, &tensor), SYSTEM, "no memory");
    OK(sirtaki_shared_tensor(world, LEN, SIRTAKI_INT32, &tensor));
    int32_t *values = tensor->data;
    for (int i = 0; i < LEN; i++) values[i] += i * rank;
    OK(sirtaki_allreduce(world, values, tensor->rows, SIRTAKI_INT32, SIRTAKI_SUM, NULL));
    for (int i = 0; i < LEN; i++) CHECK(values[i] == 3 * i);
    OK(sirtaki_result_free(tensor));
}

static void refusals_of_one_rank(void) {
    int32_t one = 1;
    for (int wrong = 0; wrong < 4; wrong++) {
        int its = rank == 1 ? wrong : -1;
        sirtaki_status status = sirtaki_allreduce(world, its == 0 ? NULL : &one, 1, its == 1 ? -1 : SIRTAKI_INT32,
                                                  its == 2 ? -1 : SIRTAKI_SUM, OPTIONS(.place = its == 3 ? -1 : 0));
        CHECK(status == (rank == 1 ? SIRTAKI_ERROR_MISUSE : SIRTAKI_ERROR_MISMATCH));
    }
    OK(sirtaki_allreduce(world, &one, 1, SIRTAKI_INT32, SIRTAKI_SUM, NULL));
    CHECK(one == 3);
}

static void stalling(void) {
    sirtaki_world *impatient;
    setenv("SIRTAKI_STALL_TIMEOUT", "500ms", 1);
    OK(sirtaki_init(&impatient));
    const sirtaki_options *options = OPTIONS(.name = rank ? "one" : "other");
    FAILS(sirtaki_broadcast(impatient, NULL, 0, SIRTAKI_UINT8, 0, options), STALLED, "instead");
    OK(sirtaki_finalize(impatient));
}

// Rank 2 leaves in good order, and then rank 1 dies.
static void ending(void) {
    sirtaki_process_set *rest;
    OK(sirtaki_finalize(NULL));
    if (rank == 2) {
        OK(sirtaki_finalize(world));
        return;
    }
    FAILS(sirtaki_barrier(world, NULL), PEER_LEFT, "has left");
    CHECK(sirtaki_error_rank() == 2);
    OK(sirtaki_process_set_create(world, (int[]){0, 1}, 2, &rest));
    const sirtaki_status status = sirtaki_barrier(world, OPTIONS(.process_set = rest));
    if (rank == 1) {
        OK(status);
        return;
    }
    // Rank 0 may hear of the death before it has seen the end of the first barrier.
    FAILS(status ? status : sirtaki_barrier(world, OPTIONS(.process_set = rest)), PEER_LOST, "rank 1");
    CHECK(sirtaki_error_rank() == 1);
    OK(sirtaki_process_set_free(rest));
    OK(sirtaki_finalize(world));
}

int main(void) {
    starting();
    reductions();
    collectives(false);
    collectives(true);
    into_given_memory();
    with_a_root();
    without_waiting();
    messages();
    through_an_exchange();
    requests();
    process_sets();
    joining();
    wrong_arguments();
    shared_memory();
    shared_tensors();
    refusals_of_one_rank();
    stalling();
    ending();
    puts("passed");
    fflush(stdout);
    // With no exit handlers, a rank that is still in the job says no goodbye.
    _Exit(EXIT_SUCCESS);
}
