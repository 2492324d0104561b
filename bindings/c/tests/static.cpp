// Counts the ranks from C++.

#include <sirtaki.h>

#include <cstdio>

int main() {
    sirtaki_world *world = nullptr;
    sirtaki_options options{};
    options.size = sizeof options;
    int32_t count = 1;
    if (sirtaki_init(&world) || sirtaki_allreduce(world, &count, 1, SIRTAKI_INT32, SIRTAKI_SUM, &options)) {
        std::fprintf(stderr, "%s\n", sirtaki_error_message());
        return 1;
    }
    std::printf("%s %d\n", sirtaki_version(), count);
    return sirtaki_finalize(world);
}
