// The text layers of an encoder-decoder model such as Whisper, run by one team from the first to the last.

typedef struct {
    LayerNorm self_norm, cross_norm, mlp_norm;
    Matrix qkv, out, cross_q, cross_out, up, down;
} CrossLayer;

// One sequence's part of a step: `rows` tokens from `position` on.
typedef struct {
    const Memory *memories;  // for each layer
    uint16_t *cache;         // for each layer, the blocks of attention.h in order
    float *queries;          // [layers][positions][width]; receives the queries that attend to the memory
    int position, rows;
} Feed;

typedef struct {
    const CrossLayer *layers;
    const Feed *feeds;
    int num_layers, num_feeds, rows, positions;  // `positions` is a multiple of BLOCK
    float *x, *narrow, *wide;
    const int *first_rows, *blocks;
} CrossStep;

static void attend_to_text(Team *team, const CrossStep *s, size_t layer) {
    const size_t heads = s->feeds->memories->heads, dim = s->feeds->memories->dim, width = heads * dim;
    EACH_SHARED(item, s->num_feeds * heads) {
        const Feed *feed = s->feeds + item / heads;
        const size_t head = item % heads, head_halves = 2 * BLOCK * dim;
        uint16_t *cache = feed->cache + layer * s->positions * 2 * width + head * head_halves;
        for (int r = 0; r < feed->rows; r++) {
            const size_t row = s->first_rows[item / heads] + r;
            const Context c = {cache, s->blocks, heads * head_halves, dim, 0, feed->position + r + 1};
            const float *q = s->wide + row * 3 * width + head * dim;
            store_last(&c, q + width, q + 2 * width);
            attend(&c, q, s->narrow + row * width + head * dim, 1);
        }
    }
}

static void attend_to_memories(Team *team, const CrossStep *s, size_t layer) {
    const size_t heads = s->feeds->memories->heads, dim = s->feeds->memories->dim, width = heads * dim;
    EACH_SHARED(item, s->num_feeds * heads) {
        const Feed *feed = s->feeds + item / heads;
        const size_t head = item % heads, first = s->first_rows[item / heads] * width;
        float *kept = feed->queries + (layer * s->positions + feed->position) * width + head * dim;
        for (int r = 0; r < feed->rows; r++) memcpy(kept + r * width, s->wide + first + r * width + head * dim, dim * sizeof(float));
        const AttendMemoryArguments attention = {feed->memories + layer, s->wide + first, width, feed->rows, s->narrow + first};
        for (int r = 0; r < feed->rows; r += MEMORY_BLOCK_QUERIES) attend_memory_block(&attention, head, r);
    }
}

// wide = m norm(x)
static void project(Team *team, const CrossStep *s, const LayerNorm *norm, const Matrix *m) {
    EACH(r, s->rows) layer_norm(norm, s->x + r * m->inputs, m->inputs, s->narrow + r * m->inputs);
    barrier_before(team, m);
    multiply(team, m, s->narrow, 0, s->rows, (Output){s->wide});
    barrier(team);
}

// x += m inputs, once every thread has written its part of them
static void add_product(Team *team, const CrossStep *s, const Matrix *m, const float *inputs) {
    barrier_before(team, m);
    multiply(team, m, inputs, 0, s->rows, (Output){s->x, {s->x}});
    barrier(team);
}

static void cross_layers_task(Team *team, const void *arguments) {
    const CrossStep *s = arguments;
    for (int layer = 0; layer < s->num_layers; layer++) {
        const CrossLayer *l = s->layers + layer;
        project(team, s, &l->self_norm, &l->qkv);
        attend_to_text(team, s, layer);
        add_product(team, s, &l->out, s->narrow);
        project(team, s, &l->cross_norm, &l->cross_q);
        attend_to_memories(team, s, layer);
        add_product(team, s, &l->cross_out, s->narrow);
        project(team, s, &l->mlp_norm, &l->up);
        EACH(r, s->rows) activate(GELU, s->wide + r * l->up.outputs, l->up.outputs, s->wide + r * l->up.outputs);
        add_product(team, s, &l->down, s->wide);
    }
}

// x is the feeds' rows end to end, and is updated in place. Returns 0, or 1 if memory ran out.
int run_cross_layers(const CrossLayer *layers, int num_layers, const Feed *feeds, int num_feeds, int positions, float *x, int threads) {
    int first_rows[num_feeds], blocks[positions / BLOCK];
    size_t rows = 0;
    for (int i = 0; i < num_feeds; rows += feeds[i++].rows) first_rows[i] = rows;
    for (int i = 0; i < positions / BLOCK; i++) blocks[i] = i;
    const size_t width = layers->qkv.inputs;
    float *narrow = malloc(sizeof(float) * rows * (width + MAX(layers->qkv.outputs, layers->up.outputs)));
    if (!narrow) return 1;
    const CrossStep step = {layers, feeds, num_layers, num_feeds, rows, positions, x, narrow, narrow + rows * width, first_rows, blocks};
    run_team(threads, cross_layers_task, &step);
    free(narrow);
    return 0;
}
