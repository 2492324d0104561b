// Fits a linear model by gradient descent, with each rank holding a part of the data.
//
//     cc regression.c $(pkg-config --cflags --libs sirtaki) -o regression
//     sirtaki run -np 3 -- ./regression

#include <sirtaki.h>
#include <stdio.h>
#include <stdlib.h>

enum { FEATURES = 3, SAMPLES = 600, STEPS = 200 };

static const double TRUE_WEIGHTS[FEATURES] = {2.0, -3.0, 0.5};

static void check(sirtaki_status status) {
    if (status != SIRTAKI_OK) {
        fprintf(stderr, "regression: %s\n", sirtaki_error_message());
        exit(EXIT_FAILURE);
    }
}

// A number from -1 to 1.
static double feature(int sample, int index) {
    return (sample * (7 + 10 * index) % 101) / 50.0 - 1.0;
}

// Adds one sample's part of the gradient, and returns its part of the mean squared error.
static double accumulate(int sample, const double *weights, double *gradient) {
    double error = 0;
    for (int i = 0; i < FEATURES; i++) {
        error += (weights[i] - TRUE_WEIGHTS[i]) * feature(sample, i);
    }
    for (int i = 0; i < FEATURES; i++) {
        gradient[i] += 2 * error * feature(sample, i) / SAMPLES;
    }
    return error * error / SAMPLES;
}

int main(void) {
    sirtaki_world *world;
    int rank, size;
    check(sirtaki_init(&world));
    check(sirtaki_rank(world, &rank));
    check(sirtaki_size(world, &size));

    // All ranks start from rank 0's weights.
    double weights[FEATURES] = {rank, rank, rank}, loss = 0;
    check(sirtaki_broadcast(world, weights, FEATURES, SIRTAKI_FLOAT64, 0, NULL));

    for (int step = 0; step < STEPS; step++) {
        double gradient[FEATURES] = {0};
        loss = 0;
        for (int sample = rank; sample < SAMPLES; sample += size) {
            loss += accumulate(sample, weights, gradient);
        }

        // The loss travels in the background, fused with the gradient if both are ready in time.
        sirtaki_request *request;
        sirtaki_options options = {.size = sizeof options, .name = "loss"};
        check(sirtaki_allreduce_async(world, &loss, 1, SIRTAKI_FLOAT64, SIRTAKI_SUM, &options, &request));
        check(sirtaki_allreduce(world, gradient, FEATURES, SIRTAKI_FLOAT64, SIRTAKI_SUM, NULL));
        for (int i = 0; i < FEATURES; i++) {
            weights[i] -= 0.5 * gradient[i];
        }
        check(sirtaki_wait(&request));
    }

    if (rank == 0) {
        printf("%d ranks: weights %.3f %.3f %.3f, loss %.6f\n", size, weights[0], weights[1], weights[2], loss);
    }
    check(sirtaki_finalize(world));
    return EXIT_SUCCESS;
}
